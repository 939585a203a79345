"""What the tests run on: ranks as processes or threads, and the checks of the promises."""
