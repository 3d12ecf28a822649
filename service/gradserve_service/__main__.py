from gradserve_service.cli import main

main(prog_name="gradserve")
