from radixmesh.cli.main import main

main()
