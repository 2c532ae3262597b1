from oblong.cli import main

main()
