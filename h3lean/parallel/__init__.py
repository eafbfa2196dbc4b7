"""One forward on several cards: shares of heads and tokens, and the transports between them."""
