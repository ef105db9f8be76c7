"""Pure decisions: state in, next step out."""
