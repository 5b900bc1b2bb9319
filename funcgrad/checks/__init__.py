"""Each check builds two routes for one question and hands them to the judge."""
