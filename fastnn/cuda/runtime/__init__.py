"""The driver, a card's queue of work, and its memory."""
