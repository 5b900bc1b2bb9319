"""The public checks, one file a question. Most build two sources and pass them to `examine`.

None may leave a weight, a `.grad`, a file or a setting of the user's changed.
"""
