# Each entry is a Lightning callback, such as +callbacks.mine._target_=mylab.Mine
{}
