"""The verbs that span packages."""
