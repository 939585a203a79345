"""What `reproduce.py` runs, and the tables and figures that it makes."""
