/* Prints how many whole numbers the input has, and their mean. */
#include <stdio.h>

int main(void)
{
    long count = 0, sum = 0, number;
    while (scanf("%ld", &number) == 1) {
        count++;
        sum += number;
    }
    if (count == 0) {
        fputs("no numbers\n", stderr);
        return 1;
    }
    printf("%ld numbers, mean %.2f\n", count, (double)sum / count);
    return 0;
}
