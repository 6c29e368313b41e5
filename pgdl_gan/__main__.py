from pgdl_gan.cli.main import main

main()
