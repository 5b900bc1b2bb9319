"""Results as frozen data, the sentences for each finding, and their text, HTML and pictures.

Nothing here measures or decides, and no other code may branch on a sentence.
"""
