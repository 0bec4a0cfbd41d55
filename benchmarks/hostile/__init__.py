"""Does a run end, and how fast, when it turns hostile after the search?"""
