"""Every use of a private part of a dependency, and every patch of one.

Nothing outside this package touches a name that begins with an underscore in another library.
The tests in tests/compat fail when one of those parts moves or changes. A patch is a context
manager, which undoes it on exit. This package imports nothing else of ours.
"""
