from feduq.cli.main import main

main()
