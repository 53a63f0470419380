"""Reading the user's data in all its forms, and splitting its rows among workers and into held-out sets."""
