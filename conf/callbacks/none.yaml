# Names for _target_ nodes of Lightning callbacks. Add one with +callbacks.NAME._target_=my.Callback.
{}
