from capward_host.cli import main

main()
