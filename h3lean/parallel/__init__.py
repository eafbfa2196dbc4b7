"""One forward on several cards: shards of heads and tokens, and the transports between them."""
