from miralib.cli import main

main()
