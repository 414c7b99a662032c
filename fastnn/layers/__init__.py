"""The layers that have a shape or state. They are descriptions: all state lives in the model."""
