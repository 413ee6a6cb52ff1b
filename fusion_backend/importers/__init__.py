"""From the models of other frameworks to our graph: a package for each."""
