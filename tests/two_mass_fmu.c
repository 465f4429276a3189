/* The two-mass drive of examples/equations.py as a co-simulation FMU. FMI is 2 or 3. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>

enum { MOTOR_SPEED, TWIST, LOAD_SPEED, TORQUE, LOAD, INERTIA, CRASH_AT, FAIL_AT, STATES };
enum { OK = 0, ERROR = 3 };
static const double STARTS[STATES] = {0, 0, 0, 0, 0, 0.02, 1e9, 1e9};

static void derivative(const double *v, const double *x, double *slope) {
    double shaft = 10 * x[TWIST] + 0.02 * (x[MOTOR_SPEED] - x[LOAD_SPEED]);
    slope[MOTOR_SPEED] = (v[TORQUE] - shaft) / 0.01;
    slope[TWIST] = x[MOTOR_SPEED] - x[LOAD_SPEED];
    slope[LOAD_SPEED] = (shaft - v[LOAD]) / v[INERTIA];
}

static int step(double *v, double time, double span) {
    if (time >= v[CRASH_AT]) raise(SIGSEGV);
    if (time >= v[FAIL_AT]) return ERROR;
    for (int part = 0; part < 50; part++) { /* the midpoint rule */
        double slope[3], middle[3];
        derivative(v, v, slope);
        for (int i = 0; i < 3; i++) middle[i] = v[i] + span / 100 * slope[i];
        derivative(v, middle, slope);
        for (int i = 0; i < 3; i++) v[i] += span / 50 * slope[i];
    }
    return OK;
}

static void *reset(void *v) { return memcpy(v, STARTS, sizeof STARTS); }

/* The reference STATES is the array of all three. */
static int get(const double *v, const unsigned *references, size_t count, double *values) {
    for (size_t i = 0; i < count; i++)
        if (references[i] == STATES) values = (double *)memcpy(values, v, 3 * sizeof *v) + 3;
        else *values++ = v[references[i]];
    return OK;
}

static int set(double *v, const unsigned *references, size_t count, const double *values) {
    for (size_t i = 0; i < count; i++) v[references[i]] = values[i];
    return OK;
}

#if FMI == 2
void *fmi2Instantiate(void) { return reset(malloc(sizeof STARTS)); }
void fmi2FreeInstance(void *v) { free(v); }
int fmi2Reset(void *v) { return !reset(v); }
int fmi2GetReal(void *v, unsigned *r, size_t n, double *values) { return get(v, r, n, values); }
int fmi2SetReal(void *v, unsigned *r, size_t n, double *values) { return set(v, r, n, values); }
int fmi2DoStep(void *v, double time, double span) { return step(v, time, span); }
#else
void *fmi3InstantiateCoSimulation(void) { return reset(malloc(sizeof STARTS)); }
void fmi3FreeInstance(void *v) { free(v); }
int fmi3Reset(void *v) { return !reset(v); }
int fmi3GetFloat64(void *v, unsigned *r, size_t n, double *values) { return get(v, r, n, values); }
int fmi3SetFloat64(void *v, unsigned *r, size_t n, double *values) { return set(v, r, n, values); }
int fmi3DoStep(void *v, double time, double span) { return step(v, time, span); }
#endif
