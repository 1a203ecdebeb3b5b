"""The operators, each written once as index expressions, and the methods that call them."""
