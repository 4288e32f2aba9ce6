from banditsim.cli.app import main

main()
