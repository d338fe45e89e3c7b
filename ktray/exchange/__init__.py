"""Mailboxes: hand-offs between processes through shared memory."""
