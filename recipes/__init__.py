"""The recipes that ship with tempsae."""
