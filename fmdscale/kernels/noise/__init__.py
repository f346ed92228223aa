"""The noise model and its variance-stabilising transform."""
