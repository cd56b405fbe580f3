"""What a call asks for, without its data. Nothing here needs torch or a GPU."""
