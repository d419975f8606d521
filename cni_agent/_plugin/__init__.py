"""The C program that the runtime calls, and the server that answers it."""
