"""Why a deletion does not finish, decided from evidence alone. `decide.py` is the way in."""
