"""YAML as strings, lists and mappings. No tag is executed, and a class named `no` or `007` keeps its name."""

import yaml

from oblong.errors import FileError, quote_value
from oblong.io import limits

type YamlValue = str | list[YamlValue] | dict[str, YamlValue] | None

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


def load_yaml(file_bytes: bytes, file: str) -> YamlValue:
    """Return the only document in `file_bytes`, the content of `file`."""
    try:
        _validate_limits(file_bytes, file)
        documents = [_convert_node(node, file) for node in yaml.compose_all(file_bytes, _LOADER)]
    except yaml.MarkedYAMLError as error:
        hint = "; write Windows paths without double quotes" if "quoted scalar" in (error.context or "") else ""
        cause = f"is not valid YAML: {error.problem} {error.context or ''}".strip() + hint
        raise FileError(file, cause, error.problem_mark.line + 1 if error.problem_mark else None) from None
    except yaml.YAMLError:
        raise FileError(file, "is not UTF-8 text; save it as UTF-8") from None
    if len(documents := [document for document in documents if document is not None]) > 1:
        raise FileError(file, "has several YAML documents; remove the --- between them")
    return documents[0] if documents else None


def _validate_limits(file_bytes: bytes, file: str) -> None:
    """Check the depth and the value count with aliases expanded, before any node is constructed."""
    anchors: dict[str | None, tuple[int, int]] = {}  # The value count and the depth of each anchored node.
    stack: list[tuple[str | None, int, int]] = [(None, 0, 0)]  # The anchor, first value index and depth so far.
    value_count = 0
    for event in yaml.parse(file_bytes, _LOADER):
        anchor, start, depth = getattr(event, "anchor", None), value_count, 0
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append((anchor, start, 0))
            anchors[anchor] = limits.MAX_YAML_VALUES + 1, 0  # An alias inside its own anchor expands forever.
        elif isinstance(event, yaml.AliasEvent):
            size, depth = anchors.get(anchor, (0, 0))
            value_count += size
        elif isinstance(event, yaml.ScalarEvent | yaml.CollectionEndEvent):
            if isinstance(event, yaml.CollectionEndEvent):
                anchor, start, child_depth = stack.pop()
                depth = child_depth + 1
            value_count += 1 + len(getattr(event, "value", "")) // 64
            anchors[anchor] = value_count - start, depth
        stack[-1] = *stack[-1][:2], max(stack[-1][2], depth)
        if len(stack) + depth > limits.MAX_NESTING_DEPTH + 1 or value_count > limits.MAX_YAML_VALUES:
            cause = (
                f"exceeds the limit of {limits.MAX_NESTING_DEPTH} nested levels or {limits.MAX_YAML_VALUES:,} values"
            )
            raise FileError(file, cause, event.start_mark.line + 1 if event.start_mark else None)


def _convert_node(node: yaml.Node, file: str) -> YamlValue:
    if isinstance(node, yaml.ScalarNode):
        return None if not node.style and node.value in ("", "~", "null") else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_convert_node(child, file) for child in node.value]
    mapping: dict[str, YamlValue] = {}
    for key, child in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise FileError(file, "has a list or a mapping as a key", key.start_mark.line + 1)
        if mapping.setdefault(key.value, value := _convert_node(child, file)) != value:
            raise FileError(file, f"has the key {quote_value(key.value)} twice, with different values; remove one")
    merged = mapping.pop("<<", None)
    return merged | mapping if isinstance(merged, dict) else mapping
