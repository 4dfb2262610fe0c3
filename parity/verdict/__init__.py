"""From what checks saw to verdicts, and from verdicts to an exit status. Nothing else decides either."""
