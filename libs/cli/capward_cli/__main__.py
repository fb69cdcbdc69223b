from capward_cli.main import main

main()
