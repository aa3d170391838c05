"""Which rows make up each batch, from row numbers alone.

Each source has an endless order of rows. A mixture draws from these orders in turn, and a plan cuts
the draws into rounds, each of which has one batch for every rank.

Saved states rest on these orders, so a change to one must raise `mds.loader.state.VERSION`.
"""
