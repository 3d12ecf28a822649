from gradserve_service.cli import main

# The process that reads long number lists loads this module too.
if __name__ == "__main__":
    main(prog_name="gradserve")
