"""The command line. Its flags and output are public; these modules are not."""
