"""The one way to edit the model: `changes` say what is edited, `readings` what is read, and `engine` runs them."""
