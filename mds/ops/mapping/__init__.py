"""`map`: a user's function on each batch, in any process, with results that outlive a kill."""
