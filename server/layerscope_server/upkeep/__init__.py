"""The collector's children that work on a store: they index, summarise, archive and prune."""
