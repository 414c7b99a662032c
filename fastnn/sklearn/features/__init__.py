"""Turns the numbers and labels that a `Reader` gives into the inputs of a network.

Nothing here changes once it is made. More training rows give a new object, whose features include
all the old ones, so that a network's first layer can be carried over exactly.
"""
