"""Graph to plan, one pure pass a file."""

from parigrad import library

library.load("op")
