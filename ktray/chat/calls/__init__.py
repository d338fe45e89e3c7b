"""What the formats of tool calls share: their description, and the parsers and grammars of their parts."""
