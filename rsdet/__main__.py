from rsdet.cli import main

main()
