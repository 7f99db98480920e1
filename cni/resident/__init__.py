"""A server that answers plugin calls, so that a launcher need not import the plugins.

    launcher                                     server
    build, plugin, input, variables          ->
                                             <-  WHICH, the paths that the call would touch
    what each of them is for the launcher    ->                  (this is the hand-over)
                                             <-  DONE, exit code, output, errors

In place of either answer the server may say DECLINED, and has then done nothing. Until it has
handed over, a launcher can give up on the server and do the work itself.
"""
