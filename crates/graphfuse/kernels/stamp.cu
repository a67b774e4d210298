// Notes the GPU's time, in nanoseconds, between the nodes of a graph that is being profiled.

extern "C" __global__ void graphfuse_stamp(unsigned long long* time) {
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(*time));
}
