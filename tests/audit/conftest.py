collect_ignore = ["scripts"]
