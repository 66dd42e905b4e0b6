"""A package, so that the server which its files share stops after the last of them."""
