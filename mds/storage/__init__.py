"""Files and stores. This layer knows sources, and nothing of the classes that users hold."""
