from seld_cli.main import main

main()
