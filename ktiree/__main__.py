from ktiree.cli.main import main

main()
