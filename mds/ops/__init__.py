"""What the methods of a set do, as functions on sources. `views/` has those that reshape it."""
