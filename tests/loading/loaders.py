from oblong import Augment, Loader


def create_mosaic_loader(dataset, **options):
    return Loader(dataset, 96, 4, **{"augment": Augment(mixup=0.3)} | options)
