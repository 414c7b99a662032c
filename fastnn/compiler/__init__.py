"""All that touches the insides of Numba, llvmlite or NumPy. Nothing else imports the first two."""
