from backtrail.cli.app import main

main()
